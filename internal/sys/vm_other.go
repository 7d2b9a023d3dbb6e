//go:build !linux

package sys

import (
	"errors"
	"os"
)

// HugeSize returns the unit in which large ranges are committed.
func HugeSize() int { return 2 << 20 }

// Transparent reports whether advised memory can get transparent huge pages.
func Transparent() bool { return false }

// AdviseHuge asks for transparent huge pages, or forbids them.
func AdviseHuge([]byte, bool) error { return errors.ErrUnsupported }

// SetApart makes whole pages a mapping of their own, which only matters on Linux.
func SetApart([]byte, bool) error { return errors.ErrUnsupported }

// Remap replaces b with memory from an explicit huge-page pool, which only Linux has.
func Remap(_ []byte, hugePage int) error {
	if hugePage == 0 {
		return nil
	}
	return errors.ErrUnsupported
}

// PopulateFile faults in part of a mapping from MapFile.
func PopulateFile(b []byte) error { return readPages(b) }

// DropCache asks the kernel to forget its cached copy of a range of f.
func DropCache(*os.File, int64, int64) error { return errors.ErrUnsupported }

// LockLimit returns -1: the limit on locked memory is unknown.
func LockLimit() int64 { return -1 }
