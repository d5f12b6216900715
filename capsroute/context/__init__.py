"""Context-guided routing (Lin et al. 2020)."""
