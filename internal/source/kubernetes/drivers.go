// Package kubernetes has the sources that ask a Kubernetes API server, and reviews tokens there.
// It makes its few REST calls itself, since client-go would not fit the proxy's memory.
package kubernetes

import (
	"time"

	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/source/connection"
)

// surroundings is what all sources have in common.
type surroundings struct {
	// podFolder holds the token, CA and namespace of the Pod's service account.
	podFolder string
	// watchSpan is the least time that a watch is asked to last. The most is twice that.
	watchSpan time.Duration
	// sockets carry all the watches that have the same credentials, of which there may be thousands.
	sockets *connection.Sockets
}

func usualSurroundings() surroundings {
	return surroundings{podFolder: "/var/run/secrets/kubernetes.io/serviceaccount", watchSpan: time.Minute, sockets: new(connection.Sockets)}
}

// Drivers returns this package's kinds of source.
func Drivers() []source.Driver { return usualSurroundings().drivers() }

func (s surroundings) drivers() []source.Driver {
	return []source.Driver{
		source.NewDriver("kubernetes_token", s.planToken),
		source.NewDriver("kubernetes_secret", s.planKey(secrets)),
		source.NewDriver("kubernetes_configmap", s.planKey(configMaps)),
		source.NewDriver("kubernetes_tls", s.planTLS),
	}
}
