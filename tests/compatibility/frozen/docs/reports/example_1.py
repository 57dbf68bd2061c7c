import modalbridge as mb

result = mb.run(mb.Recipe.load("quick"), "runs/first", report=False)
folder, tables = mb.write_report([result], "runs/paper")
print(folder / "report.html", tables[0].title)
