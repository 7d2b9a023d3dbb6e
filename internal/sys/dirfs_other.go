//go:build !linux

package sys

import (
	"io/fs"
	"os"
)

// DirFS is os.DirFS.
func DirFS(dir string) fs.FS { return os.DirFS(dir) }
