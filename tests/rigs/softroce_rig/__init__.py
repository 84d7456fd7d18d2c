"""The parts of the Soft-RoCE rig; ../softroce is its command."""
