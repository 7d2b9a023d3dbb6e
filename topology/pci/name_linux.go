package pci

import (
	"fmt"
	"os"

	"github.com/jaypipes/ghw"
	"github.com/jaypipes/pcidb"
)

// name fills in the names that the system's database knows.
func name(devices []Device) {
	// The parser panics on a damaged database, and ids will do.
	defer func() { _ = recover() }()
	// An explicit false overrides PCIDB_ENABLE_NETWORK_FETCH.
	db, err := pcidb.New(&pcidb.WithOption{EnableNetworkFetch: new(false)})
	if err != nil {
		return
	}
	// The devices may be another machine's, so ghw is kept from looking at this one.
	info, err := ghw.PCI(ghw.WithPCIDB(db), ghw.WithChroot(os.DevNull), ghw.WithDisableTopology(), ghw.WithDisableWarnings())
	if err != nil {
		return
	}
	known := func(s string) string {
		if s == "unknown" {
			return ""
		}
		return s
	}
	for i := range devices {
		d := &devices[i]
		alias := fmt.Sprintf("pci:v%08Xd%08Xsv00000000sd00000000bc03sc00i00", d.VendorID, d.ProductID)
		if named := info.ParseDevice(d.Address, alias); named != nil {
			d.Vendor, d.Product = known(named.Vendor.Name), known(named.Product.Name)
		}
	}
}
