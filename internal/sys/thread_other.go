//go:build !linux && !windows

package sys

import "errors"

func threadID() int      { return 0 }
func onMainThread() bool { return false }
func awaitExit(int)      {}

// SetAffinity confines the calling thread to the given CPUs, which this system cannot.
func SetAffinity([]int) error { return errors.ErrUnsupported }
