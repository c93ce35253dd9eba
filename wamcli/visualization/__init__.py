"""All plots. Figures are built without pyplot, so they need no display and change no global state."""
