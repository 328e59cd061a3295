"""Learn which resources a web server should push or preload. The commands are public; the modules are not."""
