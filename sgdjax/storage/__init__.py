"""The file format of saved results, and the fingerprints that identify a run."""
