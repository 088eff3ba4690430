package listener

import (
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/extension"
)

// IsIstioSidecar reports whether istiod would configure the node as a sidecar.
func IsIstioSidecar(node *corev3.Node) bool { return strings.HasPrefix(node.GetId(), "sidecar~") }

// refuseSidecarCapture refuses the two listeners by which a sidecar takes all of a Pod's
// traffic, since nothing shows that its policies would be enforced as Istio means them.
func refuseSidecarCapture(ctx extension.Context, name string) {
	if (name == "virtualInbound" || name == "virtualOutbound") && IsIstioSidecar(ctx.Node) {
		ctx.Fail("Istio's sidecar role is not supported", "run Sendling as a gateway or a waypoint, or join the workload to an ambient mesh with `sendling mesh`")
	}
}
