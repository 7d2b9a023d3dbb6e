package topology

import "golang.org/x/sys/unix"

func probeSystem() (*Machine, error) {
	return sysctl(func(name string) []byte {
		value, _ := unix.SysctlRaw(name) // Not every Mac has every name.
		return value
	}).machine(), nil
}
