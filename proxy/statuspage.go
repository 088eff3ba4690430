package proxy

import (
	"slices"

	"github.com/sendling/sendling/internal/admin"
	"github.com/sendling/sendling/internal/shortfile"
)

func (p *Proxy) overview() admin.Overview {
	s := &p.services
	overview := admin.Overview{KeySets: s.KeySets.Overview(), Activity: s.Activity, ClusterTitle: func(name string) string { return name }}
	// A reload replaces the sources.
	s.Discovery.Update(func() {
		overview.Secrets = slices.Concat(p.named.Overview(), s.Secrets.Overview())
		if p.bootstrap.IsShortFile() {
			overview.ClusterTitle = shortfile.ClusterTitle
		}
	})
	return overview
}
