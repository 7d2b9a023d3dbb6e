package vulkan

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"unsafe"

	"github.com/nearmem/nearmem/gpu"
)

const (
	extImport = "VK_EXT_external_memory_host"
	extBudget = "VK_EXT_memory_budget"
)

// A physical is a VkPhysicalDevice with what it says of itself.
type physical struct {
	*instance
	device     uintptr
	api        uint32 // what both it and the instance support
	extensions []string
	info       gpu.Info
}

// physicals lists the devices that have Vulkan 1.1, discrete ones first.
func (in *instance) physicals() ([]*physical, error) {
	var code int32
	handles, err := enumerate("vkEnumeratePhysicalDevices", func(n *uint32, items *uintptr) uintptr {
		r := in.proc("vkEnumeratePhysicalDevices").call(in.handle, uintptr(unsafe.Pointer(n)), uintptr(unsafe.Pointer(items)))
		code = int32(r)
		return r
	})
	if err != nil && code != vkErrorInitializationFailed { // Which is how drivers say that their hardware is absent.
		return nil, err
	}
	var all []*physical
	for _, h := range handles {
		p, err := in.describe(h)
		if err != nil {
			return nil, err
		}
		if p.api >= version11 {
			all = append(all, p)
		}
	}
	if all == nil {
		return nil, fmt.Errorf("%w: no driver found one with Vulkan 1.1", ErrNoDevice)
	}
	order := []gpu.Kind{gpu.Discrete, gpu.Integrated, gpu.Virtual, gpu.Other, gpu.CPU}
	slices.SortStableFunc(all, func(a, b *physical) int { return slices.Index(order, a.info.Kind) - slices.Index(order, b.info.Kind) })
	return all, nil
}

func (p *physical) offers(extension string) bool { return slices.Contains(p.extensions, extension) }

func size(n uint64) int64 { return int64(min(n, math.MaxInt64/2)) }

func (in *instance) describe(device uintptr) (_ *physical, err error) {
	p := &physical{instance: in, device: device}
	all := vkPhysicalDeviceProperties2{header: typed(vkStructureTypePhysicalDeviceProperties2)}
	in.proc("vkGetPhysicalDeviceProperties").call(device, uintptr(unsafe.Pointer(&all.properties)))
	if p.api = min(all.properties.apiVersion, in.version); p.api < version11 {
		return p, nil
	}
	p.extensions, err = extensionNames(func(n *uint32, items *vkExtensionProperties) uintptr {
		return in.proc("vkEnumerateDeviceExtensionProperties").call(device, 0, uintptr(unsafe.Pointer(n)), uintptr(unsafe.Pointer(items)))
	})
	if err != nil {
		return nil, err
	}
	allocation := vkPhysicalDeviceMaintenance3Properties{header: typed(vkStructureTypePhysicalDeviceMaintenance3Properties)}
	buffer := vkPhysicalDeviceMaintenance4Properties{header: typed(vkStructureTypePhysicalDeviceMaintenance4Properties)}
	host := vkPhysicalDeviceExternalMemoryHostPropertiesEXT{header: typed(vkStructureTypePhysicalDeviceExternalMemoryHostPropertiesExt)}
	bus := vkPhysicalDevicePCIBusInfoPropertiesEXT{header: typed(vkStructureTypePhysicalDevicePciBusInfoPropertiesExt)}
	hasBus := p.offers("VK_EXT_pci_bus_info")
	for next, offered := range map[*header]bool{
		&allocation.header: true, &buffer.header: p.api >= version13 || p.offers("VK_KHR_maintenance4"), &host.header: p.offers(extImport), &bus.header: hasBus,
	} {
		if offered {
			all.link(next)
		}
	}
	in.proc("vkGetPhysicalDeviceProperties2").call(device, uintptr(unsafe.Pointer(&all)))

	limits := &all.properties.limits
	p.info = gpu.Info{Name: fromArray(all.properties.deviceName[:]), Kind: gpu.Other, Limits: gpu.Limits{
		MaxAllocationSize: size(allocation.maxMemoryAllocationSize), MaxAllocationCount: int64(limits.maxMemoryAllocationCount),
		MaxBufferSize: size(cmp.Or(buffer.maxBufferSize, allocation.maxMemoryAllocationSize)), MaxStorageRange: int64(limits.maxStorageBufferRange),
		OffsetAlign: size(max(limits.minStorageBufferOffsetAlignment, limits.minUniformBufferOffsetAlignment, limits.minTexelBufferOffsetAlignment)),
		AtomSize:    size(max(limits.nonCoherentAtomSize, 1)), ImportAlign: size(host.minImportedHostPointerAlignment),
	}}
	if kinds := []gpu.Kind{gpu.Other, gpu.Integrated, gpu.Discrete, gpu.Virtual, gpu.CPU}; int(all.properties.deviceType) < len(kinds) {
		p.info.Kind = kinds[all.properties.deviceType]
	}
	if hasBus {
		p.info.PCIAddress = fmt.Sprintf("%04x:%02x:%02x.%x", bus.pciDomain, bus.pciBus, bus.pciDevice, bus.pciFunction)
	}
	var memory vkPhysicalDeviceMemoryProperties
	in.proc("vkGetPhysicalDeviceMemoryProperties").call(device, uintptr(unsafe.Pointer(&memory)))
	for _, h := range memory.memoryHeaps[:memory.memoryHeapCount] {
		p.info.Heaps = append(p.info.Heaps, gpu.Heap{Size: size(h.size), DeviceLocal: h.flags&vkMemoryHeapDeviceLocalBit != 0})
	}
	for _, t := range memory.memoryTypes[:memory.memoryTypeCount] {
		p.info.Types = append(p.info.Types, gpu.MemoryType{Heap: int(t.heapIndex), Flags: gpu.Flags(t.propertyFlags)})
	}
	return p, nil
}

// create makes a logical device with one compute queue and every feature that package gpu can use.
func (p *physical) create() (Engine, error) {
	e := Engine{Handles: gpu.Handles{Instance: p.handle, PhysicalDevice: p.device}, APIVersion: p.version}
	families, _ := enumerate("", func(n *uint32, items *vkQueueFamilyProperties) uintptr { // It cannot fail.
		p.proc("vkGetPhysicalDeviceQueueFamilyProperties").call(p.device, uintptr(unsafe.Pointer(n)), uintptr(unsafe.Pointer(items)))
		return vkSuccess
	})
	family := slices.IndexFunc(families, func(f vkQueueFamilyProperties) bool { return f.queueFlags&vkQueueComputeBit != 0 })
	if family < 0 {
		return e, fmt.Errorf("%w: %q has no compute queue", ErrNoDevice, p.info.Name)
	}
	e.QueueFamily = uint32(family)
	for _, name := range []string{extImport, extBudget, "VK_KHR_portability_subset"} {
		if p.offers(name) {
			e.Extensions = append(e.Extensions, name)
		}
	}

	features := vkPhysicalDeviceFeatures2{header: typed(vkStructureTypePhysicalDeviceFeatures2)}
	timeline := vkPhysicalDeviceTimelineSemaphoreFeatures{header: typed(vkStructureTypePhysicalDeviceTimelineSemaphoreFeatures)}
	address := vkPhysicalDeviceBufferDeviceAddressFeatures{header: typed(vkStructureTypePhysicalDeviceBufferDeviceAddressFeatures)}
	for name, next := range map[string]*header{"VK_KHR_timeline_semaphore": &timeline.header, "VK_KHR_buffer_device_address": &address.header} {
		if p.api < version12 && p.offers(name) {
			e.Extensions = append(e.Extensions, name)
		}
		if p.api >= version12 || p.offers(name) {
			features.link(next)
		}
	}
	p.proc("vkGetPhysicalDeviceFeatures2").call(p.device, uintptr(unsafe.Pointer(&features)))
	e.TimelineSemaphore, e.BufferDeviceAddress = timeline.timelineSemaphore != 0, address.bufferDeviceAddress != 0
	address = vkPhysicalDeviceBufferDeviceAddressFeatures{header: address.header, bufferDeviceAddress: address.bufferDeviceAddress}

	info := vkDeviceCreateInfo{header: header{vkStructureTypeDeviceCreateInfo, features.pNext}, queueCreateInfoCount: 1}
	info.pQueueCreateInfos = &vkDeviceQueueCreateInfo{
		header: typed(vkStructureTypeDeviceQueueCreateInfo), queueFamilyIndex: e.QueueFamily, queueCount: 1, pQueuePriorities: new(float32(1)),
	}
	info.enabledExtensionCount, info.ppEnabledExtensionNames = cStrings(e.Extensions)
	r := p.proc("vkCreateDevice").call(p.device, uintptr(unsafe.Pointer(&info)), 0, uintptr(unsafe.Pointer(&e.Device)))
	if err := status("vkCreateDevice", r); err != nil {
		return e, err
	}
	p.proc("vkGetDeviceQueue").call(e.Device, uintptr(family), 0, uintptr(unsafe.Pointer(&e.Queue)))
	return e, nil
}
