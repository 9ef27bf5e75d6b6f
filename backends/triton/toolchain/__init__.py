"""From Triton source to machine code, with repairs for known faults in Triton and ptxas."""
