"""The experiments of Kim et al., "Test-Time Ensemble via Linear Mode Connectivity" (ICLR 2025)."""
