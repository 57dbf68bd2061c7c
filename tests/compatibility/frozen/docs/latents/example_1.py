import modalbridge as mb

result = mb.run(mb.Recipe.load("quick"))
policy = mb.Policy.load(result.folder / "seed-0/policy")
env = mb.make_env("hyperhot")
sounds = [env.reset(seed=0)[0]["sound"], *(env.step(2)[0]["sound"] for _ in range(9))]

pictures = mb.generate(policy, {"sound": sounds}, "image")
print(pictures.values.shape)  # (10, 1, 20, 20), from 0 to 255
print(pictures.save("imagined"))  # imagined.png
