package explain

import (
	"cmp"
	"fmt"
	"strings"

	injectorv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/credential_injector/v3"
	genericv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/http/injected_credentials/generic/v3"
	oauth2v3 "github.com/envoyproxy/go-control-plane/envoy/extensions/http/injected_credentials/oauth2/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"

	credentialv1 "github.com/sendling/sendling/api/injector/v1"
	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/shortfile"
	"github.com/sendling/sendling/internal/source"
)

func (x *exchange) describeInjectors(list filterList) {
	for i, filter := range list.filters {
		disabled, decided := x.req.Info.Route.FilterDisabled(filter.GetName())
		if disabled || !decided && filter.GetDisabled() {
			continue
		}
		if cfg, ok := unpack(filter.GetTypedConfig()).(*injectorv3.CredentialInjector); ok {
			x.describeInjector(cfg, list.at.Index(i))
		} else if filter.GetConfigDiscovery() != nil {
			x.doubtFilter(filter.GetName(), true)
		}
	}
}

func (r *rehearsal) describeInjector(cfg *injectorv3.CredentialInjector, at compile.Path) {
	var text string
	switch c := unpack(cfg.GetCredential().GetTypedConfig()).(type) {
	case *genericv3.Generic:
		text = fmt.Sprintf("%s, in header %s", r.describeSecret(c.GetCredential(), isToken), cmp.Or(c.GetHeader(), "authorization"))
	case *oauth2v3.OAuth2:
		text = fmt.Sprintf("an OAuth2 token from cluster %q, got with %s",
			c.GetTokenEndpoint().GetCluster(), r.describeSecret(c.GetClientCredentials().GetClientSecret(), isToken))
	case *credentialv1.Credential:
		text = r.describeCredential(c)
	}
	if !cfg.GetOverwrite() {
		text += ", unless the client sends its own"
	}
	r.note("credential", at, "%s", text)
}

func (r *rehearsal) describeCredential(c *credentialv1.Credential) string {
	var parts []string
	add := func(cfg *tlsv3.SdsSecretConfig, use string) {
		if cfg != nil {
			parts = append(parts, r.describeSecret(cfg, isToken)+", "+use)
		}
	}
	switch form := c.GetForm().(type) {
	case *credentialv1.Credential_Header:
		add(c.GetSecret(), "in header "+form.Header.GetName())
	case *credentialv1.Credential_Query:
		add(c.GetSecret(), "in query parameter "+form.Query.GetName())
	case *credentialv1.Credential_Basic:
		add(form.Basic.GetUserSecret(), "as the Basic user")
		add(c.GetSecret(), "as the Basic password")
	case *credentialv1.Credential_Placeholder:
		place := "query parameter " + form.Placeholder.GetQuery()
		if header := form.Placeholder.GetHeader(); header != "" {
			place = "header " + header
		}
		add(c.GetSecret(), fmt.Sprintf("wherever %s has %q", place, form.Placeholder.GetText()))
	case *credentialv1.Credential_Aws:
		add(c.GetSecret(), fmt.Sprintf("to sign for %s in %s", form.Aws.GetService(), form.Aws.GetRegion()))
		add(form.Aws.GetAccessKeyId(), "as the key's ID")
		add(form.Aws.GetSessionToken(), "as the session token")
	default:
		add(c.GetSecret(), "as a bearer token")
	}
	return strings.Join(parts, "; ")
}

// Static secrets of different kinds may share a name.
func isToken(s *tlsv3.Secret) bool       { return s.GetGenericSecret() != nil }
func isCertificate(s *tlsv3.Secret) bool { return s.GetTlsCertificate() != nil }
func isTrust(s *tlsv3.Secret) bool       { return s.GetValidationContext() != nil }

// describeSecret gives a secret's name and origin.
func (r *rehearsal) describeSecret(cfg *tlsv3.SdsSecretConfig, isOfKind func(*tlsv3.Secret) bool) string {
	name, origin := cfg.GetName(), ""
	for _, static := range r.Bootstrap.GetStaticResources().GetSecrets() {
		if static.GetName() == name && isOfKind(static) {
			origin = secret.DescribeDefinition(static)
		}
	}
	for _, extension := range r.Bootstrap.GetBootstrapExtensions() {
		if sources, ok := unpack(extension.GetTypedConfig()).(*secretsv1.Sources); ok {
			origin = cmp.Or(origin, source.Describe(sources.GetSecrets()[name]))
		}
	}
	switch sds := cfg.GetSdsConfig(); {
	case sds.GetAds() != nil:
		origin = "SDS over ADS"
	case sds.GetApiConfigSource() != nil:
		origin = "SDS"
		for _, service := range sds.GetApiConfigSource().GetGrpcServices() {
			if cluster := service.GetEnvoyGrpc().GetClusterName(); cluster != "" && !r.Short {
				origin = fmt.Sprintf("SDS at cluster %q", cluster)
			}
		}
	case sds != nil:
		origin = strings.TrimSpace("SDS " + cmp.Or(sds.GetPathConfigSource().GetPath(), sds.GetPath()))
	}
	if _, madeUp := shortfile.SecretFile(name); madeUp && r.Short {
		return origin
	}
	return fmt.Sprintf("secret %q (%s)", name, origin)
}
