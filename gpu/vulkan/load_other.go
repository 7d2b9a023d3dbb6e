//go:build !(((linux && !android) || darwin || windows) && (amd64 || arm64))

package vulkan

import "errors"

// With no loader the other two are never reached.
func openLoader() (uintptr, error)      { return 0, errors.ErrUnsupported }
func callC(uintptr, []uintptr) uintptr  { return 0 }
func newCallback(debugCallback) uintptr { return 0 }
