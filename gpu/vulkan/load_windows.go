package vulkan

import "golang.org/x/sys/windows"

func openLoader() (uintptr, error) {
	proc := windows.NewLazySystemDLL("vulkan-1.dll").NewProc("vkGetInstanceProcAddr")
	if err := proc.Find(); err != nil {
		return 0, err
	}
	return proc.Addr(), nil
}
