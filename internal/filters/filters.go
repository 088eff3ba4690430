// Package filters is the table of every extension. It is of no use outside this module.
package filters

import (
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/filters/egress/gate"
	"github.com/sendling/sendling/internal/filters/extauthz"
	"github.com/sendling/sendling/internal/filters/http/admissioncontrol"
	"github.com/sendling/sendling/internal/filters/http/apikeyauth"
	"github.com/sendling/sendling/internal/filters/http/bandwidthlimit"
	"github.com/sendling/sendling/internal/filters/http/basicauth"
	"github.com/sendling/sendling/internal/filters/http/buffer"
	"github.com/sendling/sendling/internal/filters/http/composite"
	"github.com/sendling/sendling/internal/filters/http/compression"
	"github.com/sendling/sendling/internal/filters/http/cors"
	"github.com/sendling/sendling/internal/filters/http/credentialinjector"
	"github.com/sendling/sendling/internal/filters/http/csrf"
	"github.com/sendling/sendling/internal/filters/http/customresponse"
	"github.com/sendling/sendling/internal/filters/http/dynamicforwardproxy"
	"github.com/sendling/sendling/internal/filters/http/extproc"
	"github.com/sendling/sendling/internal/filters/http/fault"
	"github.com/sendling/sendling/internal/filters/http/geoip"
	"github.com/sendling/sendling/internal/filters/http/grpc"
	"github.com/sendling/sendling/internal/filters/http/headermutation"
	"github.com/sendling/sendling/internal/filters/http/headertometadata"
	"github.com/sendling/sendling/internal/filters/http/healthcheck"
	"github.com/sendling/sendling/internal/filters/http/jwtauthn"
	"github.com/sendling/sendling/internal/filters/http/oauth2"
	"github.com/sendling/sendling/internal/filters/http/router"
	"github.com/sendling/sendling/internal/filters/http/setmetadata"
	"github.com/sendling/sendling/internal/filters/http/statefulsession"
	"github.com/sendling/sendling/internal/filters/http/upstreamcodec"
	"github.com/sendling/sendling/internal/filters/istio/alpn"
	"github.com/sendling/sendling/internal/filters/istio/metadataexchange"
	"github.com/sendling/sendling/internal/filters/istio/peermetadata"
	istiostats "github.com/sendling/sendling/internal/filters/istio/stats"
	"github.com/sendling/sendling/internal/filters/istio/tunnelpeer"
	"github.com/sendling/sendling/internal/filters/istio/workloaddiscovery"
	"github.com/sendling/sendling/internal/filters/listener/httpinspector"
	"github.com/sendling/sendling/internal/filters/listener/internallistener"
	"github.com/sendling/sendling/internal/filters/listener/listenerratelimit"
	"github.com/sendling/sendling/internal/filters/listener/originaldst"
	"github.com/sendling/sendling/internal/filters/listener/proxyprotocol"
	"github.com/sendling/sendling/internal/filters/listener/tlsinspector"
	"github.com/sendling/sendling/internal/filters/mesh"
	"github.com/sendling/sendling/internal/filters/network/connectionlimit"
	"github.com/sendling/sendling/internal/filters/network/connectionratelimit"
	"github.com/sendling/sendling/internal/filters/network/directresponse"
	"github.com/sendling/sendling/internal/filters/network/echo"
	"github.com/sendling/sendling/internal/filters/network/httpmanager"
	"github.com/sendling/sendling/internal/filters/network/snicluster"
	"github.com/sendling/sendling/internal/filters/network/snidynamicforwardproxy"
	"github.com/sendling/sendling/internal/filters/network/tcpproxy"
	"github.com/sendling/sendling/internal/filters/ratelimit"
	"github.com/sendling/sendling/internal/filters/rbac"
	"github.com/sendling/sendling/internal/filters/setfilterstate"
	"github.com/sendling/sendling/internal/filters/udp/udpproxy"
)

// Registry returns the extensions that a proxy knows. To add one, add a line here.
func Registry() *extension.Registry {
	return extension.NewRegistry(append(composite.Extensions(),
		internallistener.Extension(),

		httpinspector.Extension(),
		listenerratelimit.Extension(),
		originaldst.Extension(),
		proxyprotocol.Extension(),
		tlsinspector.Extension(),
		udpproxy.Extension(),

		// An error suggests the first terminal filter of a kind.
		httpmanager.Extension(),
		connectionlimit.Extension(),
		connectionratelimit.Extension(),
		directresponse.Extension(),
		echo.Extension(),
		ratelimit.Network(),
		snicluster.Extension(),
		snidynamicforwardproxy.Extension(),
		tcpproxy.Extension(),

		admissioncontrol.Extension(),
		apikeyauth.Extension(),
		bandwidthlimit.Extension(),
		basicauth.Extension(),
		buffer.Extension(),
		compression.Compressor(),
		compression.Decompressor(),
		cors.Extension(),
		credentialinjector.Extension(),
		csrf.Extension(),
		customresponse.Extension(),
		dynamicforwardproxy.Extension(),
		extproc.Extension(),
		fault.Extension(),
		gate.Extension(),
		geoip.Extension(),
		grpc.HTTP1Bridge(),
		grpc.Stats(),
		grpc.Web(),
		headermutation.Extension(),
		headertometadata.Extension(),
		healthcheck.Extension(),
		jwtauthn.Extension(),
		oauth2.Extension(),
		ratelimit.Global(),
		ratelimit.Local(),
		router.Extension(),
		setmetadata.Extension(),
		statefulsession.Extension(),
		upstreamcodec.Extension(),

		extauthz.Extension(),
		rbac.Extension(),
		setfilterstate.Extension(),
		istiostats.Extension(),

		alpn.Extension(),
		metadataexchange.Extension(),
		metadataexchange.Labelled(),
		peermetadata.Extension(),
		tunnelpeer.Extension(),
		workloaddiscovery.Extension(),

		mesh.Extension(),
		mesh.HTTPConnect(),
		mesh.InboundHBONE(),
		mesh.InboundPlaintext(),
		mesh.Outbound(),
		mesh.SOCKS5(),
	)...)
}
