"""Code that depends on the internals of other packages: trainers, servers and tracker SDKs."""
