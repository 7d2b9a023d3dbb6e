//go:build !linux

package pci

// name leaves a replayed machine's devices with their ids: only Linux has a pci.ids.
func name([]Device) {}
