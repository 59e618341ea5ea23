"""Select the plugin's kernel or the vendor's for each call and token count, by timing both."""
