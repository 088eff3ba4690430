package proxy

import (
	"path/filepath"
	"slices"

	"github.com/sendling/sendling/internal/admin"
	"github.com/sendling/sendling/internal/shortfile"
)

func (p *Proxy) overview() admin.Overview {
	s := &p.services
	overview := admin.Overview{KeySets: s.KeySets.Overview(), Activity: s.Activity, ClusterTitle: func(name string) string { return name }}
	var short bool
	// A reload replaces the sources.
	s.Discovery.Update(func() {
		overview.Secrets = slices.Concat(p.named.Overview(), s.Secrets.Overview())
		short = p.bootstrap.IsShortFile()
	})
	if short {
		overview.ClusterTitle = shortfile.ClusterTitle
		for i, secret := range overview.Secrets {
			if path, ok := shortfile.SecretFile(secret.Name); ok {
				overview.Secrets[i].Name = filepath.Base(path)
			}
		}
	}
	return overview
}
