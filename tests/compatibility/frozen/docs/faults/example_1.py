import modalbridge as mb

result = mb.run(mb.Recipe.load("quick"), out="runs/first")
policy = mb.Policy.load("runs/first/seed-0/policy").with_fallback(safe_action=0)
readings, _ = mb.make_env("hyperhot").reset(seed=0)

policy.act(readings, timestamps={"image": 10.0, "sound": 10.2}, now=10.2)
assert policy.status == {"image": "stale", "sound": "used"}
assert policy.ages == {"image": 6, "sound": 0}
