project('mdnreg-embedding-example', 'c', 'cython')

# Cython finds mdnreg's declarations on sys.path. There is no header to include or library to link.
py = import('python').find_installation(pure: false)
py.extension_module('embedded', 'embedded.pyx', install: true)
