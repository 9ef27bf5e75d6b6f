"""The PyTorch front end. Nothing outside it imports PyTorch."""
