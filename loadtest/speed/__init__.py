"""The speed scenarios: each times keepline beside a floor or a peer, in the same run."""
