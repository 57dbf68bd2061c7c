import modalbridge as mb

recipe = mb.Recipe.load("quick", {"encoder.type": "mine.py:Mine", "encoder.spread": 2})
result = mb.run(recipe)

registry = mb.Registry.installed()
registry.add_file("mine.py")
policy = mb.Policy.load(result.folder / "seed-0/policy", registry=registry)
