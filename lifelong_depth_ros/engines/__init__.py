"""The accelerated engines that run an encoder and its heads."""
