"""One checkpoint from many ranks: what each holds, who writes what, and the joint commit."""
