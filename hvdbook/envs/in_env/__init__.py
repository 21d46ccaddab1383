"""The programs that set-up launches inside the environment that it builds."""
