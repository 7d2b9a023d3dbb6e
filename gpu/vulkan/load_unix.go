//go:build ((linux && !android) || darwin) && (amd64 || arm64)

package vulkan

import (
	"errors"
	"runtime"

	"github.com/ebitengine/purego"
)

func openLoader() (uintptr, error) {
	names := []string{"libvulkan.so.1", "libvulkan.so"}
	if runtime.GOOS == "darwin" {
		names = []string{"libvulkan.1.dylib", "/usr/local/lib/libvulkan.1.dylib", "/opt/homebrew/lib/libvulkan.1.dylib", "libMoltenVK.dylib"}
	}
	var failures error
	for _, name := range names {
		library, err := purego.Dlopen(name, purego.RTLD_NOW|purego.RTLD_LOCAL)
		if err == nil {
			return purego.Dlsym(library, "vkGetInstanceProcAddr")
		}
		failures = errors.Join(failures, err)
	}
	return 0, failures
}
