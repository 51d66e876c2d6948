"""What is known about metres without the network: range data and the floor."""
