"""Under model.py: the plan of the layers, their functions, and the Muon optimizer."""
