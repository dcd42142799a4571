"""From reconstructed maps to debiased band powers, and to a limit on birefringence."""
