import modalbridge as mb

env = mb.make_env("hyperhot", render_mode="rgb_array")
env.reset(options={"ship_x": 70, "direction": -1, "shooters": [-1, -1, -1, -1, -1, 2]})
picture = env.render()
