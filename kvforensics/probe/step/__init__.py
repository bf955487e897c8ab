"""Recording a forward pass: launching the device work, and turning its results into events."""
