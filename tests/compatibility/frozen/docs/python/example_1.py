import modalbridge as mb

recipe = mb.Recipe.load("quick", {"agent.n_step": 3})
result = mb.run(recipe, out="runs/first")
for row in result.rows:
    print(row["method"], row["test"], row["win_rate"])
