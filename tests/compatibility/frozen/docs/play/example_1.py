import modalbridge as mb

path = mb.record_run(None, "dark.gif", seconds=1, sensors=["sound"])  # None is the bundled run.
