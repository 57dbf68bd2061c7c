import modalbridge as mb

result = mb.run(mb.Recipe.load("quick"), out="runs/first")
policy = mb.Policy.load("runs/first/seed-0/policy")
readings, _ = mb.make_env("hyperhot").reset(seed=0)
action = policy.act({"sound": readings["sound"]})
