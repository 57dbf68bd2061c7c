import modalbridge as mb

mb.run(mb.Recipe.load("quick"), out="runs/first")
policy = mb.Policy.load("runs/first/seed-0/policy").with_fallback(safe_action=0)
mb.export_onnx(policy, "policy.onnx")
