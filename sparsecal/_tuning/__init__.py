"""`calibrate`: it drives the model, and refines, allocates and corrects its thresholds."""
