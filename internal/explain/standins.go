package explain

import (
	"cmp"
	"slices"

	bootstrapv3 "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	rbacv3 "github.com/envoyproxy/go-control-plane/envoy/config/rbac/v3"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	injectorv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/credential_injector/v3"
	loginv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/oauth2/v3"
	httprbacv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/rbac/v3"
	networkrbacv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/rbac/v3"
	genericv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/http/injected_credentials/generic/v3"
	oauth2v3 "github.com/envoyproxy/go-control-plane/envoy/extensions/http/injected_credentials/oauth2/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protopath"
	"google.golang.org/protobuf/reflect/protorange"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/anypb"

	egressv1 "github.com/sendling/sendling/api/egress/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/secret"
)

// StandIn is the name and the value of the one secret in a rehearsal.
const StandIn = "sendling-stand-in"

func standInSecret() *tlsv3.Secret {
	generic := &tlsv3.GenericSecret{Secret: secret.InlineBytes([]byte(StandIn))}
	return &tlsv3.Secret{Name: StandIn, Type: &tlsv3.Secret_GenericSecret{GenericSecret: generic}}
}

// ReplaceSecrets puts stand-ins in the place of the secrets that a bootstrap reads from files
// and variables, so that someone who does not have those can validate it.
func ReplaceSecrets(bootstrap *bootstrapv3.Bootstrap) error {
	ca, err := devca.New(StandIn)
	if err != nil {
		return err
	}
	leaf, err := ca.Issue(devca.Subject{CommonName: StandIn})
	if err != nil {
		return err
	}
	isOutside := func(data *corev3.DataSource) bool { return data.GetFilename()+data.GetEnvironmentVariable() != "" }
	keys, err := signingKeys(bootstrap)
	if err != nil {
		return err
	}
	visit(bootstrap, func(msg proto.Message) {
		switch m := msg.(type) {
		case *tlsv3.Secret:
			value, generic := []byte(cmp.Or(keys[m.GetName()], StandIn)), m.GetGenericSecret()
			if isOutside(generic.GetSecret()) {
				generic.Secret = secret.InlineBytes(value)
			}
			for name, part := range generic.GetSecrets() {
				if isOutside(part) {
					generic.Secrets[name] = secret.InlineBytes(value)
				}
			}
		case *tlsv3.TlsCertificate:
			if slices.ContainsFunc([]*corev3.DataSource{m.GetCertificateChain(), m.GetPrivateKey(), m.GetPkcs12(), m.GetPassword()}, isOutside) {
				m.CertificateChain, m.PrivateKey, m.Pkcs12, m.Password = secret.InlineBytes(leaf.CertPEM), secret.InlineBytes(leaf.KeyPEM), nil, nil
			}
		case *tlsv3.CertificateValidationContext:
			if isOutside(m.GetTrustedCa()) {
				m.TrustedCa, m.Crl = secret.InlineBytes(ca.PEM()), nil
			}
		}
	})
	return nil
}

// visit shows see each message within root, those in an Any too. It may change them.
func visit(root proto.Message, see func(proto.Message)) {
	_ = protorange.Range(root.ProtoReflect(), func(at protopath.Values) error {
		if msg, ok := at.Index(-1).Value.Interface().(protoreflect.Message); ok && msg.IsValid() {
			see(msg.Interface())
		}
		return nil
	})
}

// unpack returns nil for a type that is not linked.
func unpack(packed *anypb.Any) proto.Message {
	msg, _ := packed.UnmarshalNew()
	return msg
}

// dry returns a copy of cfg that needs no secret and writes no audit line.
func dry[Config proto.Message](r *rehearsal, cfg Config) Config {
	cfg = proto.CloneOf(cfg)
	standIn := &tlsv3.SdsSecretConfig{Name: StandIn}
	visit(cfg, func(msg proto.Message) {
		switch m := msg.(type) {
		case *tlsv3.SdsSecretConfig:
			m.Name, m.SdsConfig = StandIn, nil
		case *injectorv3.CredentialInjector:
			if m.GetCredential().GetTypedConfig().MessageIs(&oauth2v3.OAuth2{}) {
				m.Credential.TypedConfig = compile.Pack(&genericv3.Generic{Credential: standIn})
			}
		case *loginv3.OAuth2Config:
			m.AuthType, m.PrivateKeyJwtConfig = loginv3.OAuth2Config_URL_ENCODED_BODY, nil // The stand-in is no private key.
		case *routev3.RouteConfiguration: // A mirror changes nothing for the request itself.
			m.RequestMirrorPolicies = nil
		case *routev3.VirtualHost:
			m.RequestMirrorPolicies = nil
		case *routev3.RouteAction:
			m.RequestMirrorPolicies = nil
		case *egressv1.Gate:
			m.Audit = ""
		case *egressv1.CallerProof:
			m.Proof = &egressv1.CallerProof_Password{Password: standIn}
		case *rbacv3.RBAC:
			matches := r.lucky == (m.GetAction() != rbacv3.RBAC_DENY)
			for _, policy := range m.GetPolicies() {
				r.settlePermissions(matches, policy.GetPermissions()...)
				r.settlePrincipals(matches, policy.GetPrincipals()...)
				settleCondition(matches, policy)
			}
		case *httprbacv3.RBAC:
			r.settleMatcher(m.GetMatcher())
		case *networkrbacv3.RBAC:
			r.settleMatcher(m.GetMatcher())
		}
	})
	return cfg
}

// settlePermissions makes a constant of each part that the question does not answer.
func (r *rehearsal) settlePermissions(matches bool, list ...*rbacv3.Permission) {
	for _, p := range list {
		r.settlePermissions(matches, slices.Concat(p.GetAndRules().GetRules(), p.GetOrRules().GetRules())...)
		if inner := p.GetNotRule(); inner != nil {
			r.settlePermissions(!matches, inner)
		}
		if p.GetDestinationIp() != nil || r.unfetchedKeys && (p.GetMetadata() != nil || p.GetSourcedMetadata() != nil) {
			if p.Rule = (&rbacv3.Permission_Any{Any: true}); !matches {
				p.Rule = &rbacv3.Permission_NotRule{NotRule: &rbacv3.Permission{Rule: p.Rule}}
			}
		}
	}
}

func (r *rehearsal) settlePrincipals(matches bool, list ...*rbacv3.Principal) {
	for _, p := range list {
		r.settlePrincipals(matches, slices.Concat(p.GetAndIds().GetIds(), p.GetOrIds().GetIds())...)
		if inner := p.GetNotId(); inner != nil {
			r.settlePrincipals(!matches, inner)
		}
		isAddress := p.GetSourceIp() != nil || p.GetDirectRemoteIp() != nil || p.GetRemoteIp() != nil
		if isAddress || r.unfetchedKeys && (p.GetMetadata() != nil || p.GetSourcedMetadata() != nil) {
			if p.Identifier = (&rbacv3.Principal_Any{Any: true}); !matches {
				p.Identifier = &rbacv3.Principal_NotId{NotId: &rbacv3.Principal{Identifier: p.Identifier}}
			}
		}
	}
}
