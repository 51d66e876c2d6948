"""Everything kept on disk: samples, model versions and environment packs."""
