"""Ways of advancing from one node in time to the next, each as kernels for the time loop."""
