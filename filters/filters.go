// Package filters is the table of every extension. It is of no use outside this module.
package filters

import (
	"slices"

	"github.com/sendling/sendling/filters/egress/gate"
	"github.com/sendling/sendling/filters/http/credentialinjector"
	"github.com/sendling/sendling/filters/http/dynamicforwardproxy"
	"github.com/sendling/sendling/filters/http/jwtauthn"
	"github.com/sendling/sendling/filters/http/router"
	"github.com/sendling/sendling/filters/http/upstreamcodec"
	"github.com/sendling/sendling/filters/listener/httpinspector"
	"github.com/sendling/sendling/filters/listener/internallistener"
	"github.com/sendling/sendling/filters/listener/originaldst"
	"github.com/sendling/sendling/filters/listener/tlsinspector"
	"github.com/sendling/sendling/filters/mesh"
	"github.com/sendling/sendling/filters/network/httpmanager"
	"github.com/sendling/sendling/filters/network/snidynamicforwardproxy"
	"github.com/sendling/sendling/filters/network/tcpproxy"
	"github.com/sendling/sendling/filters/rbac"
	"github.com/sendling/sendling/filters/setfilterstate"
	"github.com/sendling/sendling/internal/extension"
)

// Registry returns the extensions that a proxy knows. To add one, add a line here.
func Registry() *extension.Registry {
	return extension.NewRegistry(slices.Concat(matchList(), routingList(), balancingList(), connectionsList(), managerList(), calloutsList(), leadList(), loginList(), trafficList(), []extension.Extension{
		internallistener.Extension(),

		httpinspector.Extension(),
		originaldst.Extension(),
		tlsinspector.Extension(),

		httpmanager.Extension(),
		snidynamicforwardproxy.Extension(),
		tcpproxy.Extension(),

		credentialinjector.Extension(),
		dynamicforwardproxy.Extension(),
		gate.Extension(),
		jwtauthn.Extension(),
		router.Extension(),
		upstreamcodec.Extension(),

		rbac.Extension(),
		setfilterstate.Extension(),

		mesh.Extension(),
		mesh.HTTPConnect(),
		mesh.InboundHBONE(),
		mesh.InboundPlaintext(),
		mesh.Outbound(),
		mesh.SOCKS5(),
	})...)
}
