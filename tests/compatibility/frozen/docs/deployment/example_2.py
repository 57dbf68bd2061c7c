by_sight = mb.LatentObservation(mb.make_env("hyperhot"), "runs/first", ["image"], noise=1)
by_ear = mb.LatentObservation(mb.make_env("hyperhot"), "runs/first", ["sound"])
assert by_sight.observation_space == by_ear.observation_space
latent, info = by_ear.reset(seed=0)
