"""What `sinksparse bench` measures. Weights and inputs are random, so this shows speed and never quality."""
