package route

import (
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
)

// termination says which methods open a tunnel that ends at this proxy.
type termination struct{ connect, post bool }

func compileTermination(s compile.Scope, list []*routev3.RouteAction_UpgradeConfig) (t termination) {
	for i, cfg := range list {
		switch connect := cfg.GetConnectConfig(); {
		case connect == nil:
		case matcher.LowerASCII(cfg.GetUpgradeType()) == "connect":
			t = termination{connect: true, post: connect.GetAllowPost()}
		default:
			s.Index(i).Field("connect_config").Failf("remove it, or make the upgrade_type CONNECT",
				"upgrade %q cannot be terminated", cfg.GetUpgradeType())
		}
	}
	return t
}

// Terminates reports whether req is a tunnel whose contents go to the cluster as raw TCP.
func (f *Forwarding) Terminates(req *message.Request) bool {
	return f.termination.connect && req.Method == "CONNECT" || f.termination.post && req.Method == "POST"
}
