"""An ordered map that kernels change while they run."""
