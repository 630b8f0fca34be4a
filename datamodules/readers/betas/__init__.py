"""A lab's own betas: NIfTI, GIFTI, CIFTI or GLMsingle files with BIDS events."""
