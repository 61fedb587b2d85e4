"""The colours that pictures, plots and pages share."""

INK = "#1c2430"
MUTED = "#667085"
FAINT = "#aab2c0"
RULE = "#e4e7ec"
ACCENT = "#2f5fd0"
RIGHT = "#12855f"
WRONG = "#d6452c"
