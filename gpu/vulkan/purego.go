//go:build ((linux && !android) || darwin || windows) && (amd64 || arm64)

package vulkan

import "github.com/ebitengine/purego"

func callC(fn uintptr, args []uintptr) uintptr {
	r, _, _ := purego.SyscallN(fn, args...)
	return r
}

func newCallback(f debugCallback) uintptr { return purego.NewCallback(f) }
