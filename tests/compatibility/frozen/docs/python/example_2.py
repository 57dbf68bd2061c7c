env = mb.make_env("hyperhot")
policy = mb.Policy.load("runs/first/seed-0/policy")

readings, _ = env.reset(seed=0)
policy.reset()
ended = False
while not ended:
    action = policy.act({"sound": readings["sound"]})
    readings, reward, terminated, truncated, info = env.step(action)
    ended = terminated or truncated
print(info["won"], policy.status)
